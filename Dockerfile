# docker build -t pipetrain .
# docker build -t pipetrain:cpu --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
# docker build -t pipetrain:hf --build-arg EXTRAS=huggingface,ctranslate2 .
ARG BASE=docker.io/library/python:3.12-slim-bookworm
FROM ${BASE}

# As process 1, Python would ignore SIGTERM until training starts. tini passes signals on.
RUN apt-get update \
    && apt-get install -y --no-install-recommends "tini=0.19.*" \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 pipetrain \
    && install -d -o pipetrain -g pipetrain /workspace \
    && python3 -m venv /opt/pipetrain
ENV PATH=/opt/pipetrain/bin:${PATH} PYTHONUNBUFFERED=1

# The largest layer first. PyPI's torch brings the CUDA libraries; the host brings the driver.
ARG TORCH_VERSION=2.14.1
ARG TORCH_INDEX=
RUN PIP_INDEX_URL="${TORCH_INDEX}" pip install --no-cache-dir "torch==${TORCH_VERSION}"

WORKDIR /src
COPY pyproject.toml .
# The dependencies come before the code, so that a change to the code keeps their layer.
ARG EXTRAS=
RUN python -c "import os, tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = [project['optional-dependencies'][name] for name in os.getenv('EXTRAS', '').replace(',', ' ').split()]; \
print(*sum(extras, project['dependencies']), sep='\n')" > requirements.txt \
    && pip install --no-cache-dir -r requirements.txt

COPY . .
RUN pip install --no-cache-dir --no-deps .

# torch would hand some CUDA operators to Triton, which needs a C compiler that this image lacks.
ENV TORCH_DISABLE_NATIVE_JIT=1
# torchrun would kill its ranks 30 seconds after a signal, in the middle of a large save.
ENV TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600

USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["tini", "--"]
CMD ["pipetrain", "--help"]
