# The `flockstep` program with PyTorch. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t flockstep .
#
# Build on it to add your own workload and its packages.

FROM rust:1.95-bookworm AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/build
WORKDIR /source
COPY . .
RUN /opt/build/bin/pip wheel --no-deps --wheel-dir /wheels .

FROM python:3.12-slim-bookworm
# Triton compiles C at run time. torch needs it for `--compile`, and for some eager products on CUDA.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && rm -r /var/lib/apt/lists/*
# PyPI's torch brings its own CUDA libraries, but not the driver. NVIDIA's runtime adds that where the
# loader looks. GKE only mounts it, under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl
RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
COPY --chown=1000 examples/pytorch examples
ENTRYPOINT ["flockstep"]
CMD ["--help"]
