// Preloaded into NNI's manager. It allows a tuner ten seconds to connect, which a busy machine
// can miss with any tuner.
const usual = setTimeout;
globalThis.setTimeout = Object.assign(
  (callback, ms, ...rest) => {
    const isForTuner = String(callback).includes("Tuner did not connect");
    return isForTuner ? usual(callback, 600000).unref() : usual(callback, ms, ...rest);
  },
  usual,
);
