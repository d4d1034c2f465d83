# docker build --tag scoreline .
# docker build --tag scoreline-gpu --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.14-slim AS base-cpu

# CUDA and cuDNN are installed by pip, in the versions that onnxruntime-gpu requires. These variables make the NVIDIA
# Container Toolkit mount the host's driver.
FROM base-cpu AS base-cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# With "auto", a container without a GPU would fall back to the CPU and pass its health check.
ENV SCORELINE_DEVICE=cuda

FROM base-${DEVICE}
ARG DEVICE

RUN useradd --create-home --uid 10001 scoreline
COPY pyproject.toml requirements.lock README.md /source/
COPY schema /source/schema
COPY worker /source/worker
COPY training /source/training
# The two builds of onnxruntime install the same files, so one is removed before the other is installed.
RUN pip install --no-cache-dir --constraint /source/requirements.lock /source \
    && if [ "$DEVICE" = cuda ]; then \
        pip uninstall --yes onnxruntime \
        && pip install --no-cache-dir --constraint /source/requirements.lock --group /source/pyproject.toml:cuda; \
    fi \
    && rm -r /source

# Kubernetes can verify runAsNonRoot only for a numeric UID.
USER 10001
WORKDIR /home/scoreline
ENV NUMBA_CACHE_DIR=/home/scoreline/.cache/numba
# Fill numba's cache with the compiled tokenizer. A container recompiles it only if its file system is read-only.
RUN scoreline predict --device cpu "It works."

HEALTHCHECK --interval=30s --timeout=10s --start-period=30s CMD ["scoreline", "worker", "--check"]
ENTRYPOINT ["scoreline"]
CMD ["worker"]
