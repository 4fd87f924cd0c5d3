# An image for every node of a Ray cluster, and for single runs:
#
#   docker build --tag repertory .
#   mkdir -p runs
#   docker run --volume "$PWD/runs:/runs" --user "$(id -u)" repertory repertory train dqn-cartpole --out /runs/a --resume
FROM python:3.11-slim

# Repertory's extras, separated by commas.
ARG EXTRAS=atari,gcs,minatar,s3

# KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -r /var/lib/apt/lists/*

COPY . /source
# Ray's `default` extra has the job server, and the health checks that KubeRay's probes call.
RUN pip install --no-cache-dir "/source[${EXTRAS}]" "ray[default]" && rm -r /source

# Without the second, Ray starts the learner at nice 15.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
# `docker run --user` may name any uid. It needs a home that it can write, and a name, which torch asks for.
RUN useradd --create-home --uid 1000 repertory && chmod 1777 /home/repertory
ENV HOME=/home/repertory USER=repertory
USER 1000
WORKDIR /home/repertory
CMD ["repertory", "--help"]
