ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}
COPY requirements.txt server.py /app/
# The model is part of the image, so an instance downloads nothing.
RUN pip install --no-cache-dir --requirement /app/requirements.txt \
    && hf download Xenova/all-MiniLM-L6-v2 tokenizer.json onnx/model.onnx --local-dir /app/model
ENV HOST=0.0.0.0 MODEL=/app/model PYTHONUNBUFFERED=1
USER 1000
EXPOSE 8000
CMD ["python3", "/app/server.py"]
