# Build from the root of a clone. See docs/deploy.md.
ARG PYTHON_IMAGE=python:3.12-slim-bookworm
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /dist .

# An engine's own image, with kvlift beside it.
FROM ${ENGINE_IMAGE} AS engine
COPY --from=wheel /dist /dist
RUN python3 -m pip install --no-cache-dir "$(echo /dist/*.whl)[s3,encryption]"

# vLLM's router, for fleet.yaml.
FROM ${PYTHON_IMAGE} AS router
RUN python3 -m pip install --no-cache-dir "vllm-router==0.1.17"

# The store alone. It needs every dependency but torch, which is gigabytes.
FROM ${PYTHON_IMAGE} AS store
COPY --from=wheel /dist /dist
RUN python3 -m pip install --no-cache-dir --no-deps /dist/*.whl \
    && python3 -m pip install --no-cache-dir numpy msgspec typer rich pyyaml xxhash filelock prometheus-client \
    && python3 -m pip install --no-cache-dir obstore cryptography
ARG MOONCAKE=no
RUN if [ "$MOONCAKE" = yes ]; then \
        apt-get update \
        && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers libnuma1 libcurl4 \
        && rm -rf /var/lib/apt/lists/* \
        && python3 -m pip install --no-cache-dir mooncake-transfer-engine-non-cuda; \
    fi
RUN install -d -o 10001 -g 10001 -m 0750 /run/kvlift && install -d -o 10001 -g 10001 -m 0700 /var/cache/kvlift
USER 10001:10001
ENTRYPOINT ["kvlift"]
CMD ["serve", "--store", "/run/kvlift/store.sock", "--group", "10001"]
