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

// It also looks at its trials only every five seconds, and a test would spend its time waiting.
const timers = require("timers/promises");
const delay = timers.setTimeout;
timers.setTimeout = (ms, ...rest) => delay(ms === 5000 ? 500 : ms, ...rest);
