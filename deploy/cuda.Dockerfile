# docker build -f deploy/cuda.Dockerfile -t ledgerserve:cuda .

# FlashInfer and Triton compile kernels at run time, so the compilers and Python's headers stay in the image.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /cache ledgerserve && install -d -o 10001 /cache
RUN python3 -m venv /opt/ledgerserve && /opt/ledgerserve/bin/pip install --no-cache-dir torch==2.13.0
COPY pyproject.toml setup.py MANIFEST.in README.md /src/
COPY ledgerserve /src/ledgerserve
RUN /opt/ledgerserve/bin/pip install --no-cache-dir torch==2.13.0 "/src[cuda,pd,tracing]"
ENV PATH=/opt/ledgerserve/bin:$PATH HOME=/cache
USER 10001
EXPOSE 30000
HEALTHCHECK --start-period=30m \
    CMD ["python3", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:30000/health', timeout=5)"]
# As process 1, the server would not be ended by a SIGTERM that comes while it loads.
ENTRYPOINT ["tini", "--", "ledgerserve", "serve", "--host", "0.0.0.0"]
