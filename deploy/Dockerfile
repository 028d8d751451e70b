# From the checkout's root: docker build -f deploy/Dockerfile -t ballast:0.1.0 .
# One image serves the server, the agents and the command line.
FROM mambaorg/micromamba:2 AS micromamba

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
# Or cpu. Building for CUDA needs no GPU.
ARG BACKEND=cuda
ENV BALLAST_BACKEND=$BACKEND XDG_CACHE_HOME=/opt/ballast/cache

FROM base AS build
COPY --from=micromamba /bin/micromamba /usr/local/bin/micromamba
WORKDIR /opt/ballast/current
COPY . .
RUN ./dev build programs \
    && find build -mindepth 2 -maxdepth 2 ! -name bin -exec rm -rf {} + \
    && rm -r tests

FROM base
# The programs hold the absolute paths of their libraries and of the Python sources.
COPY --from=build /opt/ballast/cache/ballast/envs /opt/ballast/cache/ballast/envs
COPY --from=build /opt/ballast/current /opt/ballast/current
RUN useradd --uid 7470 --user-group --create-home ballast \
    && install -d -o ballast -g ballast /var/lib/ballast /srv/ballast
# PATH is for `docker exec` and `kubectl exec`, which pass the entry point by.
ENV PATH=/opt/ballast/current/build/cpu/bin:$PATH \
    HF_HOME=/srv/ballast/huggingface \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 7470:7470
WORKDIR /home/ballast
EXPOSE 7470 7471
ENTRYPOINT ["/opt/ballast/current/dev", "exec"]
CMD ["ballast", "--help"]
