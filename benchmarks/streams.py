"""Ways to stream the decoder of a Piper voice, each against its runtime's whole run, on one thread.

tract is left out unless it is installed.
"""

import importlib.util
import tempfile

import numpy as np
import onnx
import onnxruntime
from tiles import AXIS, decoder, speech, timed
from timing import cpu

import onnxpad

ENDS, DELAY = 4096, 2582  # samples


def on_one_thread():
    """A runner. It keeps each file open."""
    options, sessions = onnxruntime.SessionOptions(), {}
    options.intra_op_num_threads = 1

    def run(path, feeds):
        if path not in sessions:
            sessions[path] = onnxpad.session(path, options=options)
        return sessions[path].run(None, feeds)

    return run


def ours(path, z, chunk):
    run, chunks = on_one_thread(), np.split(z, range(chunk, z.shape[AXIS], chunk), AXIS)
    player = onnxpad.player(onnxpad.stream(path, chunk=chunk, verify=False).model, runner=run)
    tiled = onnxpad.tiled(path, runner=run)
    whole = lambda: run(path, {"z": z})[0]  # noqa: E731
    yield "stream", whole, lambda: (y for [y] in player.play(chunks))
    yield "halo", whole, lambda: (y for [y] in tiled.stream(chunks, AXIS))


def pulsed(path, z, chunk):
    import tract

    def loaded(length):
        model = tract.onnx().load(path)
        model.set_input_fact(0, f"1,{z.shape[1]},{length},f32")
        model.set_output_fact(0, None)
        return model.into_model()

    whole, model = loaded(z.shape[AXIS]).into_runnable(), loaded("S")
    model.transform(tract.Pulse(chunk, symbol="S"))
    runnable = model.into_runnable()  # its own "pulse.delay" is too short for this model

    def play():
        """It is not told where the sound ends, so zeros flush it."""
        state, step = runnable.spawn_state(), 256
        x = np.pad(z, [(0, 0), (0, 0), (0, DELAY // step + chunk)])
        for start in range(0, z.shape[AXIS] + DELAY // step + 1, chunk):
            y = state.run([x[..., start : start + chunk].copy()])[0].to_numpy()
            at = start * step - DELAY
            if (y := y[..., max(-at, 0) : z.shape[AXIS] * step - at]).size:
                yield np.array(y)

    yield "tract's pulse", lambda: np.array(whole.run([z])[0].to_numpy()), play


def main(path):
    model, z = onnx.load(path), speech(4.7)
    del model.graph.value_info[:]
    onnx.save(model, path)
    print(f"{cpu()}\n{'':24}all chunks  first sound  largest error  away from the ends")
    ways = [ours, pulsed] if importlib.util.find_spec("tract") else [ours]
    for chunk in (8, 32):
        for name, whole, play in (each for way in ways for each in way(path, z, chunk)):
            (seconds, wanted), (every, pieces), (first, _) = timed(
                whole, lambda play=play: list(play()), lambda play=play: next(play())
            )
            error = np.abs(np.concatenate(pieces, AXIS) - wanted)
            print(
                f"{chunk:2} frames, {name:14}{every / seconds:9.2f}{first / seconds:13.3f}"
                f"{error.max():15.0e}{error[..., ENDS:-ENDS].max():20.0e}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(decoder(folder))
