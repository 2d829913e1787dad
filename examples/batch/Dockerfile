FROM python:3.11-slim
COPY job.py /app/job.py
USER 10001
CMD ["python3", "/app/job.py"]
