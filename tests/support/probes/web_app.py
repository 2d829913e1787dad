"""A FastAPI app that redirects.

A call to `/api/predict` gets FastAPI's own redirect to `/api/predict/`, unless its headers `x-status` and `x-location`
ask for another. In that location, `SELF` stands for the address at which the app was called.
"""

import os

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

app = FastAPI()


class Prompt(BaseModel):
    text: str


@app.middleware("http")
async def redirect_if_asked(request: Request, call_next):
    if request.url.path != "/api/predict" or "x-status" not in request.headers:
        return await call_next(request)
    location = request.headers.get("x-location", "").replace("SELF", f"http://{request.headers['host']}")
    return Response(status_code=int(request.headers["x-status"]), headers={"location": location} if location else {})


@app.get("/v2/health/ready")
async def health():
    return {}


@app.post("/api/predict/")
async def predict(prompt: Prompt):
    return prompt


@app.api_route("/api/seen", methods=["GET", "POST"])
async def seen(request: Request):
    body, kind = await request.body(), request.headers["content-type"]
    return {"method": request.method, "query": request.url.query, "body": body, "type": kind}


@app.post("/endless/{count}")
async def endless(count: int):
    return RedirectResponse(f"/endless/{count + 1}")


if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ["PORT"]), log_level="warning")
