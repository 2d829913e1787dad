"""A Gradio app that keeps state for each session, and returns a file."""

import os
import tempfile

import gradio as gr


def shout(text, count):
    with tempfile.NamedTemporaryFile("w", suffix=".txt", delete=False) as file:
        file.write(text.upper())
    return f"{text.upper()} {count + 1}", file.name, count + 1


with gr.Blocks() as demo:
    text, count = gr.Textbox(label="Text"), gr.State(0)
    outputs = [gr.Textbox(label="Shout"), gr.File(label="Transcript"), count]
    gr.Button("Send").click(shout, [text, count], outputs)

demo.launch(server_port=int(os.environ["PORT"]))
