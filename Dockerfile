# The driver:     docker buildx build --platform linux/amd64,linux/arm64 -t gpu-dra .
# The simulator:  the same, with --target simulator -t gpu-dra-sim
# For kubectl:    the same, with --target kubectl --output DIR

# Both must have the same glibc.
ARG RUST_IMAGE=rust:1.95-bookworm
ARG GLIBC_IMAGE=debian:bookworm-slim

# Cross-compiles, so that no step runs under emulation.
FROM --platform=$BUILDPLATFORM ${RUST_IMAGE} AS build
ARG TARGETARCH
WORKDIR /src
COPY hack/cross-build hack/
RUN hack/cross-build prepare "$TARGETARCH"
COPY . .
RUN hack/cross-build build "$TARGETARCH" /out

FROM build AS build-kubectl
ARG TARGETARCH
RUN hack/cross-build kubectl "$TARGETARCH" /out

FROM scratch AS kubectl
COPY --from=build-kubectl /out/kubectl-gpu_dra /

# `--build-context binaries=DIR` replaces this stage with programs that are built already.
FROM scratch AS binaries
COPY --from=build /out/ /

# buildah 1.28 would otherwise keep the build stage's platform.
FROM --platform=linux/$TARGETARCH ${GLIBC_IMAGE} AS glibc

# What our programs and NVIDIA's NVML link to, and the C++ library for Fabric Manager's libnvfm.
FROM scratch AS runtime
COPY --from=glibc /usr/lib/*-linux-gnu/ld-linux-* /lib64/
COPY --from=glibc /usr/lib/*-linux-gnu/ld-linux-* \
    /usr/lib/*-linux-gnu/libc.so.6 \
    /usr/lib/*-linux-gnu/libdl.so.2 \
    /usr/lib/*-linux-gnu/libgcc_s.so.1 \
    /usr/lib/*-linux-gnu/libm.so.6 \
    /usr/lib/*-linux-gnu/libpthread.so.0 \
    /usr/lib/*-linux-gnu/libresolv.so.2 \
    /usr/lib/*-linux-gnu/librt.so.1 \
    /usr/lib/*-linux-gnu/libstdc++.so.6 \
    /lib/
COPY --from=glibc /usr/share/doc/libc6/copyright /usr/share/doc/libc6/
COPY LICENSE /usr/share/doc/gpu-dra/
ENV PATH=/usr/bin

FROM runtime AS simulator
COPY --from=binaries /gpu-sim /usr/bin/
ENTRYPOINT ["/usr/bin/gpu-sim"]

FROM runtime AS driver
COPY --from=binaries /gpu-dra /gpu-dra-hook /usr/bin/
ENTRYPOINT ["/usr/bin/gpu-dra"]
