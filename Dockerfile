# Any Debian image with Python 3.11 to 3.13 and its venv module will do.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
# With `cuda`, CUDA's libraries come as Python packages, so the base needs none.
ARG VARIANT=server
# The dependencies first, so that a change to the code reuses their layer.
COPY requirements/${VARIANT}.txt requirements/
RUN python3 -m venv /opt/tensord && /opt/tensord/bin/pip install -r requirements/${VARIANT}.txt
COPY . .
RUN /opt/tensord/bin/pip install --no-deps . && /opt/tensord/bin/pip check

FROM ${BASE}
RUN useradd --uid 10001 --user-group --home-dir /data --shell /usr/sbin/nologin tensord \
    && install -d -o tensord -g tensord /data
COPY --from=build /opt/tensord /opt/tensord
# On all addresses, the server starts only with TENSORD_TOKEN_FILE or TENSORD_NO_AUTH.
ENV PATH=/opt/tensord/bin:$PATH TENSORD_HOST=0.0.0.0 TENSORD_DATA=/data
# Downloaded models and temporary files go to the volume too, so the root can be read-only.
ENV HOME=/data TMPDIR=/data
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
VOLUME /data
EXPOSE 7470 7471
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["tensord", "health"]
ENTRYPOINT ["tensord"]
CMD ["serve"]
