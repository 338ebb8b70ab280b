# docs/install.md shows how to build and run this image.
FROM python:3.13-slim AS build
COPY . /source
# The image has no compiler, so the build brings one, which stays behind in this stage.
RUN python -m venv /opt/stoker && /opt/stoker/bin/pip install --no-cache-dir "/source[audio]"

FROM python:3.13-slim
COPY --from=build /opt/stoker /opt/stoker
RUN useradd --create-home --uid 1000 stoker && install --directory --owner=stoker --group=stoker /data
# A published port reaches only a server that listens beyond the container's loopback.
ENV PATH=/opt/stoker/bin:$PATH HF_HOME=/data/huggingface STOKER_HOME=/data/stoker STOKER_HOST=0.0.0.0
USER 1000
VOLUME /data
EXPOSE 8377
ENTRYPOINT ["stoker"]
CMD ["serve"]
