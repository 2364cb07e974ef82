# From the repository's root: docker build -f docker/cpu.Dockerfile -t farfold:cpu .
FROM python:3.14-slim AS build
COPY . /source
RUN python -m venv /opt/farfold && /opt/farfold/bin/pip install --no-cache-dir "/source[cloud]"

FROM python:3.14-slim
# rasterio's wheel links to the system's libexpat.
# The archive drops old versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home farfold && install -d -o farfold /data
COPY --from=build /opt/farfold /opt/farfold
# Only /tmp and the output directory have to be writable.
ENV PATH=/opt/farfold/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba MPLCONFIGDIR=/tmp/matplotlib
USER 10001
WORKDIR /data
ENTRYPOINT ["farfold"]
CMD ["--help"]
