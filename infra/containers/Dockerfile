# One image for every part of Tessera. Build it from the top of the repository:
#
#   docker build -f infra/containers/Dockerfile -t tessera .
FROM python:3.11.14-slim-bookworm

# On a GPU, torch.compile needs a compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# TORCH=cpu leaves out torch's gigabytes of CUDA libraries.
ARG TORCH=
ARG EXTRAS=postgres,finetune,gcs,s3
WORKDIR /opt/tessera

# The dependencies have a layer of their own, which a change to the source does not rebuild.
COPY pyproject.toml constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt uv \
    && uv pip install --system --no-cache --compile-bytecode -c constraints.txt \
        -r pyproject.toml --extra "$EXTRAS" ${TORCH:+--torch-backend "$TORCH"}
COPY . .
RUN uv pip install --system --no-cache --compile-bytecode --no-deps .

# A new volume takes its owner and its mode from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 tessera \
    && install -d -o tessera -g tessera -m 700 /tessera
USER 1000:1000
ENV TESSERA_HOME=/tessera HF_HOME=/tessera/huggingface PYTHONUNBUFFERED=1
WORKDIR /tessera
CMD ["tessera", "--help"]
