# From the repository's root: docker build -f deploy/Dockerfile -t streamdrift:0.1.0 .
FROM python:3.14-slim AS build
# For topics with a Schema Registry: --build-arg EXTRAS=fast,registry
ARG EXTRAS=fast
COPY pyproject.toml README.md /source/
COPY streamdrift /source/streamdrift
RUN python -m venv /opt/streamdrift && /opt/streamdrift/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM python:3.14-slim
COPY --from=build /opt/streamdrift /opt/streamdrift
# Only /tmp has to be writable. Numba's cache is keyed to the CPU, so it is filled where the image runs.
ENV PATH=/opt/streamdrift/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
EXPOSE 9464
ENTRYPOINT ["streamdrift"]
CMD ["run", "--config", "/etc/streamdrift/streamdrift.toml", "--log-format", "json"]
