# docker build --target cpu  --tag nibble:0.1.0-cpu .
# docker build --target cuda --tag nibble:0.1.0-cuda12 .
#
# Both are Debian 12, on which nibble is tested. NVIDIA's image lends only its toolkit.

# Blackwell needs 12.8 or later, and any 12 runs on the drivers that most fleets have.
ARG CUDA_VERSION=12.9.1
FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu22.04 AS toolkit

FROM debian:12-slim AS compiler
WORKDIR /source
COPY scripts/install-packages.sh scripts/
RUN scripts/install-packages.sh build package python

FROM compiler AS build-cpu
COPY . .
RUN make arrow package

FROM compiler AS build-cuda
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
COPY --from=toolkit /usr/include/nccl.h /usr/local/include/
COPY . .
# Without a working nvcc the build would go on, and leave the module out.
RUN make arrow package && test -f build/libnibble-cuda.so

FROM debian:12-slim AS runtime
# The chart's release-workers.sh needs curl and jq.
RUN apt-get update -qq \
    && apt-get install -qq --no-install-recommends curl jq \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 65532 nibble \
    && useradd --uid 65532 --gid 65532 --create-home nibble
WORKDIR /home/nibble
EXPOSE 7070
ENTRYPOINT ["nibble"]
CMD ["--help"]

FROM runtime AS cuda
RUN --mount=from=toolkit,target=/toolkit \
    cp -a /toolkit/usr/local/cuda-*.*/lib64/libcublasLt.so.* /toolkit/usr/lib/*/libnccl.so.* /usr/local/lib \
    && ldconfig
RUN --mount=from=build-cuda,source=/source/build,target=/packages \
    apt-get update -qq \
    && apt-get install -qq --no-install-recommends /packages/*.deb \
    && rm -rf /var/lib/apt/lists/*
# The driver comes from the host: through NVIDIA's container toolkit, or on GKE in this folder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532

FROM runtime AS cpu
RUN --mount=from=build-cpu,source=/source/build,target=/packages \
    apt-get update -qq \
    && apt-get install -qq --no-install-recommends /packages/nibble_*.deb \
    && rm -rf /var/lib/apt/lists/*
# Otherwise, on a host with a GPU, --device auto would ask for the CUDA module.
ENV CUDA_VISIBLE_DEVICES=-1
USER 65532:65532
