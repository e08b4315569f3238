# From the project's root: docker build -f deploy/docker/Dockerfile -t numoe:0.2.0 .
# The image runs on any CPU of its architecture, and chooses its kernels when it starts.
FROM python:3.11-bookworm AS build
COPY . /source
RUN python -m venv /opt/numoe && /opt/numoe/bin/pip install --no-cache-dir /source

FROM python:3.11-slim-bookworm
COPY --from=build /opt/numoe /opt/numoe
RUN useradd --uid 10001 --create-home numoe && install -d -o numoe /models /cache
ENV PATH=/opt/numoe/bin:$PATH HF_HOME=/models/huggingface
USER 10001
EXPOSE 8080 9091 50051 50061
ENTRYPOINT ["numoe"]
