"""`/invocations`, by MLflow's own code and a registered model's, with our queue between them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.pyfunc import FLAVOR_NAME, PyFuncModel, scoring_server
from starlette.responses import Response

from models.errors import ModelError
from tasks.inference.publishing import pyfunc
from tasks.inference.publishing.packaging import interface
from tasks.inference.publishing.pyfunc import Question
from tasks.inference.serving.scheduler import Answer
from tasks.inference.serving.versions import ServedModel

AnswerAll = Callable[[Sequence[Question]], list[Answer]]


class _QueuedModel(pyfunc.WholeModel):
    """Puts all the rows of a table in the queue at once, so that they can share batches."""

    def __init__(self, model: ServedModel, answer_all: AnswerAll) -> None:
        super().__init__(model.bundle)
        self._answer_all = answer_all
        self.fault: Exception | None = None
        """A failure that was not the client's. MLflow would report it as a bad request."""

    def _answer(self, questions: Sequence[Question]) -> Iterable[dict[str, Any]]:
        try:
            answers = self._answer_all(questions)
        except Exception as error:
            self.fault = None if isinstance(error, ModelError) else error
            raise
        for question, answer in zip(questions, answers, strict=True):
            for output in answer.outputs:
                yield pyfunc.reply_row(question, output, answer.to_png)


def invoke(model: ServedModel, body: bytes, content_type: str, answer_all: AnswerAll) -> Response:
    pyfunc.refuse_unknown_parameters()
    signature, _ = interface(model.stored.sampling)
    flavors = {FLAVOR_NAME: {"loader_module": pyfunc.__name__}}
    queued = _QueuedModel(model, answer_all)
    wrapped = PyFuncModel(Model(signature=signature, flavors=flavors), queued)
    try:
        result = scoring_server.invocations(body, content_type, wrapped, signature.inputs)
    except MlflowException as error:
        if queued.fault:
            raise queued.fault from None
        status = error.get_http_status_code()
        return Response(error.serialize_as_json(), status, media_type="application/json")
    return Response(result.response, result.status, media_type=result.mimetype)
