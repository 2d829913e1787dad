ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}
COPY requirements.txt server.py /app/
RUN pip install --no-cache-dir --requirement /app/requirements.txt
ENV HOST=0.0.0.0 PYTHONUNBUFFERED=1
USER 1000
EXPOSE 8000
# As process 1, Python would ignore SIGTERM.
STOPSIGNAL SIGINT
CMD ["python3", "/app/server.py"]
