"""A FastAPI app that builds links, redirects, sets a cookie and has a WebSocket."""

from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import HTMLResponse, RedirectResponse

app = FastAPI()


@app.get("/", response_class=HTMLResponse)
def home(request: Request):
    return f"""<h1>Shop</h1><a href="{request.url_for("item", number=7)}">Item</a><p id=echo></p>
    <form method=post action="{request.url_for("order")}"><button>Order</button></form>
    <script>new WebSocket("{request.url_for("greet")}").onmessage = (event) => echo.textContent = event.data</script>"""


@app.get("/links/")
def links(request: Request):
    return {"item": str(request.url_for("item", number=7)), "client": request.client.host}


@app.get("/items/{number}")
def item(number: int, request: Request):
    return {"item": number, "cookies": request.cookies, "authorization": request.headers.get("authorization")}


@app.post("/orders")
def order(request: Request):
    response = RedirectResponse(request.url_for("item", number=8), 303)
    response.set_cookie("basket", "full")
    return response


@app.websocket("/greetings")
async def greet(socket: WebSocket):
    await socket.accept()
    await socket.send_text("Welcome")
    await socket.close()
