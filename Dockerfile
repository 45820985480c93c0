# docker build --target cpu  --build-arg TORCH_INDEX=... --tag tierserve:0.2.0-cpu .
# docker build --target cuda --tag tierserve:0.2.0-cuda .

# Any Debian image with Python 3.11 or later and its headers. CUDA's libraries come in PyTorch's wheels.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
RUN python3 -m venv /opt/tierserve
ENV PATH=/opt/tierserve/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# The package index to take PyTorch from. pip's own has only the CUDA build, which is several GB larger.
ARG TORCH_INDEX=
COPY constraints.txt .
RUN pip install --constraint constraints.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --constraint constraints.txt torch

ARG EXTRAS=otel
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY server server
COPY trainer trainer
# The install succeeds even if it cannot build the native kernels, but an image must not go without them.
RUN pip install --constraint constraints.txt ".[$EXTRAS]" && python -c "import tierserve.backends.native._kernels"

FROM build AS build-cuda
COPY deploy/image .
RUN pip install triton==3.7.1 && ./build-triton-launcher /opt/tierserve/triton

FROM ${BASE_IMAGE} AS runtime
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache tierserve \
    && install --directory --owner tierserve --group root --mode 775 /cache
ENV PATH=/opt/tierserve/bin:$PATH HOME=/cache PYTHONUNBUFFERED=1 TIERSERVE_HOST=0.0.0.0 TIERSERVE_PORT=8000
USER 10001:10001
WORKDIR /cache
# All that is ever written: downloaded models and compiled GPU kernels.
VOLUME ["/cache", "/tmp"]
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD ["python", "-I", "-S", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['TIERSERVE_PORT'])); c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tierserve"]
CMD ["serve"]

FROM runtime AS cuda
COPY --from=build-cuda /opt/tierserve /opt/tierserve
ENV CC=/opt/tierserve/triton/cc NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM runtime AS cpu
COPY --from=build /opt/tierserve /opt/tierserve
