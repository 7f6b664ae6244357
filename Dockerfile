# One image for routers and replicas. torch's wheel brings CUDA's libraries; the node has the driver.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers at run time, with gcc and the base image's Python headers.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /tmp longstride \
    && install --directory --owner longstride /models

# torch has a layer of its own, which a change to the source leaves cached.
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch
COPY . /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[otel]"

# Only /models and /tmp are written to. Some clusters mount the driver under /usr/local/nvidia.
ENV HF_HOME=/models
ENV HOME=/tmp
ENV TMPDIR=/tmp
ENV TRITON_CACHE_DIR=/tmp/triton
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 10001
EXPOSE 8000 50051
ENTRYPOINT ["longstride"]
CMD ["--help"]
