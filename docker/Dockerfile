# One image for every service. Any base with Python 3.14 or later, pip, and nginx or apt will do.
ARG BASE=python:3.14-slim
FROM ${BASE}

RUN command -v nginx || { apt-get update \
    && apt-get install --yes --no-install-recommends nginx \
    && rm -rf /var/lib/apt/lists/*; }

# The dependencies come first, so that a change to the code does not fetch torch again.
COPY pyproject.toml /src/
RUN python -c "import tomllib; print(*tomllib.load(open('/src/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >/src/requirements.txt \
    && python -m pip install --no-cache-dir --requirement /src/requirements.txt

COPY . /src/
# Volumes take their mode from these folders.
RUN python -m pip install --no-cache-dir --no-deps /src \
    && chmod -R a+rX /src/docker \
    && mkdir -p /sepal/keys /sepal/public \
    && chown 1000:1000 /sepal/keys /sepal/public \
    && chmod 700 /sepal/keys

# The image has no C compiler, which torch's just-in-time CUDA kernels need.
ENV PYTHONPATH=/src/docker \
    PYTHONUNBUFFERED=1 \
    TORCH_DISABLE_NATIVE_JIT=1 \
    HOME=/tmp \
    USER=sepal \
    FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1 \
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
WORKDIR /sepal
USER 1000:1000
