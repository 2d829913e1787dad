# One image for every service and the agent. The base needs a shell, and Python 3.11 or later with pip.
ARG BASE_IMAGE=python:3.11-slim
# reval renders charts with this image's /usr/bin/helm, which must be linked statically.
ARG HELM_IMAGE=alpine/helm:3.19.0

FROM ${HELM_IMAGE} AS helm

FROM ${BASE_IMAGE} AS wheel
COPY . /source
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM ${BASE_IMAGE}
# Add the user by hand, as base images differ in their tools. Some libraries fail if the user has no name.
RUN echo fnplane:x:10001:10001::/home/fnplane:/bin/sh >> /etc/passwd \
    && echo fnplane:x:10001: >> /etc/group \
    && mkdir -p /home/fnplane \
    && chown 10001:10001 /home/fnplane
COPY --from=helm /usr/bin/helm /usr/local/bin/helm
COPY requirements.txt /usr/share/fnplane/
RUN python -m pip install --no-cache-dir --requirement /usr/share/fnplane/requirements.txt
COPY --from=wheel /wheel /usr/share/fnplane/
RUN python -m pip install --no-cache-dir --no-deps /usr/share/fnplane/*.whl

# A numeric id lets Kubernetes verify that the user is not root.
USER 10001:10001
WORKDIR /home/fnplane
ENV PYTHONUNBUFFERED=1
EXPOSE 8080
ENTRYPOINT ["fnplane"]
CMD ["--help"]
