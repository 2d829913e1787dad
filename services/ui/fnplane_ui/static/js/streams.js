// Reads a response as it arrives.

/** Yields the text of a response, chunk by chunk. */
export async function* textChunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  while (reader) {
    const { done, value } = await reader.read();
    if (done) return;
    yield value;
  }
}

/** Yields the generated text from the server-sent events of a chat completion. */
export async function* chatChunks(response) {
  let rest = "";
  for await (const chunk of textChunks(response)) {
    const lines = (rest + chunk).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((it) => /^data: *\{/.test(it))) {
      const { error, choices } = JSON.parse(line.slice("data:".length));
      if (error) throw new Error(error.message);
      yield choices?.[0]?.delta?.content ?? "";
    }
  }
}

/** Indents JSON, keeping numbers exactly as written if the browser can. Other text is returned unchanged. */
export function prettyJson(text) {
  const exact = (_, value, context) =>
    typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
  try {
    return JSON.stringify(JSON.parse(text, exact), null, 2);
  } catch {
    return text;
  }
}
