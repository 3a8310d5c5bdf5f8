# docker build -f deploy/cpu.Dockerfile -t ledgerserve:cpu .

FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# PyTorch's index of CPU builds. Without it, torch brings several GB of CUDA libraries that are never used.
ARG TORCH_INDEX_URL
RUN python3 -m venv /opt/ledgerserve \
    && /opt/ledgerserve/bin/pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch==2.13.0
COPY pyproject.toml setup.py MANIFEST.in README.md /src/
COPY ledgerserve /src/ledgerserve
# The install goes on without the kernels if they fail to build, and an image must not.
RUN /opt/ledgerserve/bin/pip install --no-cache-dir "/src[tracing]" \
    && ls /opt/ledgerserve/lib/python3*/site-packages/ledgerserve/model_executor/backends/cpu/_kernels*.so

FROM python:3.12-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /cache ledgerserve && install -d -o 10001 /cache
COPY --from=build /opt/ledgerserve /opt/ledgerserve
ENV PATH=/opt/ledgerserve/bin:$PATH HOME=/cache
USER 10001
EXPOSE 30000
HEALTHCHECK --start-period=30m \
    CMD ["python3", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:30000/health', timeout=5)"]
# As process 1, the server would not be ended by a SIGTERM that comes while it loads.
ENTRYPOINT ["tini", "--", "ledgerserve", "serve", "--host", "0.0.0.0"]
