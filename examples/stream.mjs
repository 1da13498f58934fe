// Plays a file from `onnxpad stream` on onnxruntime-web. It needs no onnxpad.
//
//   npm install onnxruntime-web
//   node stream.mjs model.stream.onnx input.f32 output.f32
//
// Both sounds are raw float32, and time is the last axis. `play` works in a page as it is.

const ARRAYS = {float32: Float32Array, int32: Int32Array, uint8: Uint8Array, int8: Int8Array};
const product = sizes => sizes.reduce((a, b) => a * b, 1);

// Yields each part of the first output as soon as it is final. A signal is an array of channels.
export async function* play(ort, session, signal) {
  const zeros = ({type, shape}) => new ort.Tensor(type, new ARRAYS[type](product(shape)), shape);
  const feeds = Object.fromEntries(session.inputMetadata.map(input => [input.name, zeros(input)]));
  const states = session.inputNames.filter(name => name.startsWith("state_"));
  const [x, y] = [feeds[session.inputNames[0]], session.outputNames[0]];
  const chunk = x.dims.at(-1);

  for (let start = 0, done = false; !done; start += chunk) {
    // A short chunk ends the stream. Empty ones follow, until the rest has come out.
    const pieces = signal.map(channel => channel.subarray(start, start + chunk));
    pieces.forEach((piece, i) => x.data.set(piece, i * chunk));
    feeds.length.data[0] = pieces[0].length;

    const outputs = await session.run(feeds);
    for (const name of states) feeds[name] = outputs[`next_${name}`];
    const [first, stop] = outputs[`${y}_keep`].data;
    yield channels(outputs[y].data, outputs[y].dims).map(channel => channel.slice(first, stop));
    done = outputs.done.data[0];
  }
}

function channels(data, dims) {
  const count = product(dims.slice(0, -1)), length = data.length / count;
  return Array.from({length: count}, (_, i) => data.subarray(i * length, (i + 1) * length));
}

if (globalThis.process?.argv[1]?.endsWith("stream.mjs")) {
  const [ort, fs] = [await import("onnxruntime-web"), await import("node:fs")];
  const [model, input, output] = process.argv.slice(2);
  const session = await ort.InferenceSession.create(fs.readFileSync(model));
  const samples = new Float32Array(Uint8Array.from(fs.readFileSync(input)).buffer);
  const parts = [];
  for await (const part of play(ort, session, channels(samples, session.inputMetadata[0].shape)))
    parts.push(part);
  const joined = parts[0].flatMap((_, i) => parts.map(part => new Uint8Array(part[i].buffer)));
  fs.writeFileSync(output, Buffer.concat(joined));
}
