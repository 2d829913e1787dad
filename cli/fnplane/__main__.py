from fnplane.main import app

app(prog_name="fnplane")
