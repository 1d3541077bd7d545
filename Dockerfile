ARG BASE_IMAGE=python:3.15-slim-bookworm

FROM $BASE_IMAGE AS build
RUN python -m venv /opt/bodyrange
COPY deploy/requirements.lock /source/
RUN /opt/bodyrange/bin/pip install --no-cache-dir --no-deps --requirement /source/requirements.lock
COPY pyproject.toml README.md /source/
COPY bodyrange /source/bodyrange
RUN /opt/bodyrange/bin/pip install --no-cache-dir --no-deps /source && /opt/bodyrange/bin/pip check

FROM $BASE_IMAGE
# Redis makes one container a whole service. docker-compose.yml runs its own instead.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home bodyrange \
    && install --directory --owner bodyrange --mode 700 /data
COPY --from=build /opt/bodyrange /opt/bodyrange
ENV PATH=/opt/bodyrange/bin:$PATH \
    NUMBA_CACHE_DIR=/home/bodyrange/kernels \
    BODYRANGE_DATA_DIR=/data \
    BODYRANGE_HOST=0.0.0.0
USER 10001
WORKDIR /data

# The kernels are compiled for this processor. On another kind, a worker compiles them again as it starts.
RUN python -c "from bodyrange.workers.warmup import compile_all_kernels; compile_all_kernels()"

VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz/api'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["bodyrange"]
CMD ["serve", "--first-token"]
