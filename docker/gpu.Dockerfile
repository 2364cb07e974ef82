# From the repository's root: docker build -f docker/gpu.Dockerfile -t farfold:gpu .
# The host needs NVIDIA driver 580 or newer. For driver 535 or a V100, add --build-arg CUDA_EXTRA=cuda12.
# The wheels contain the CUDA libraries, so the base image needs none and sets no minimum driver version of its own.
FROM python:3.14-slim
ARG CUDA_EXTRA=cuda13
# rasterio's wheel links to the system's libexpat.
# The archive drops old versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home farfold && install -d -o farfold /data
RUN --mount=target=/source python -m venv /opt/farfold \
    && /opt/farfold/bin/pip install --no-cache-dir "/source[${CUDA_EXTRA},cloud]"
# The NVIDIA container runtime mounts these parts of the driver. Some Kubernetes services use /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Only /tmp and the output directory must be writable. A persistent /tmp keeps the compiled kernels between runs.
ENV PATH=/opt/farfold/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba MPLCONFIGDIR=/tmp/matplotlib \
    CUPY_CACHE_DIR=/tmp/cupy CUDA_CACHE_PATH=/tmp/cuda
USER 10001
WORKDIR /data
ENTRYPOINT ["farfold"]
CMD ["--help"]
