// Reading an answer as it arrives.

/** Yields the text of a response, piece by piece. */
export async function* piecesOf(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  while (reader) {
    const { done, value } = await reader.read();
    if (done) return;
    yield value;
  }
}

/** Yields what a model says, from the server-sent events of a chat completion. */
export async function* speechOf(response) {
  let rest = "";
  for await (const piece of piecesOf(response)) {
    const lines = (rest + piece).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((it) => /^data: *\{/.test(it))) {
      const { error, choices } = JSON.parse(line.slice("data:".length));
      if (error) throw new Error(error.message);
      yield choices?.[0]?.delta?.content ?? "";
    }
  }
}

/** JSON is indented. Its numbers stay as they were written, where the browser can tell. */
export function tidy(text) {
  const exact = (_, value, context) =>
    typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
  try {
    return JSON.stringify(JSON.parse(text, exact), null, 2);
  } catch {
    return text;
  }
}
