# A scheduler, workers and one study, on a network that the host does not publish.
#   DATA=/directory/with/study.toml RUN_AS=$(id -u) docker compose -f docker/compose.yaml run --rm study
x-farfold: &farfold
  image: farfold:cpu
  build: { context: .., dockerfile: docker/cpu.Dockerfile }
  user: "${RUN_AS:-10001}"
  read_only: true
  init: true
  tmpfs: ["/tmp"]
  volumes: ["${DATA:?Set DATA to the directory that contains study.toml}:/data"]

services:
  scheduler:
    <<: *farfold
    entrypoint: [dask, scheduler, --no-dashboard]

  # For GPUs: the GPU image in every service, `gpus: all`, and [dask, cuda, worker, "tcp://scheduler:8786"].
  worker:
    <<: *farfold
    entrypoint: [dask, worker, "tcp://scheduler:8786", --no-dashboard]
    deploy: { replicas: 2 }
    depends_on: [scheduler]

  study:
    <<: *farfold
    command: [run, study.toml, --scheduler, "tcp://scheduler:8786"]
    depends_on: [worker]
