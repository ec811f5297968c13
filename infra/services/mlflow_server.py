"""`python -m infra.services.mlflow_server PORT [HOST]` serves MLflow behind the guard.

`mlflow server` takes no middleware, and its own lets in pages from every other local port.
"""

import os
import sys

import uvicorn

from infra import storage, tracking
from infra.services import guard, login_links, secret
from infra.services.alias_moves import following_aliases

if __name__ == "__main__":
    os.environ.update(  # How `mlflow server` tells its workers what to serve.
        _MLFLOW_SERVER_FILE_STORE=tracking.tracking_uri(),
        _MLFLOW_SERVER_REGISTRY_STORE=tracking.tracking_uri(),
        _MLFLOW_SERVER_ARTIFACT_ROOT="mlflow-artifacts:/",
        _MLFLOW_SERVER_ARTIFACT_DESTINATION=str(storage.home() / "artifacts"),
        _MLFLOW_SERVER_SERVE_ARTIFACTS="true",
        _MLFLOW_SGI_NAME="uvicorn",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    if guard.allowed_hosts():  # MLflow's own checks would refuse what the guard has let in.
        os.environ.update(MLFLOW_SERVER_ALLOWED_HOSTS="*", MLFLOW_SERVER_CORS_ALLOWED_ORIGINS="*")
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores()
    token = os.environ.pop(secret.TOKEN_VARIABLE, "")  # Its children have no use for it.
    pages = following_aliases(app)
    protected = login_links.protected(pages, secret.credentials(), token, open_paths=["/health"])
    host = sys.argv[2] if sys.argv[2:] else "127.0.0.1"
    uvicorn.run(protected, host=host, port=int(sys.argv[1]), access_log=False)
