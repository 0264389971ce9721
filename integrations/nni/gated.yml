# nnictl create --config gated.yml
experimentName: digits
searchSpaceFile: search_space.yml
trialCommand: python trial.py
trialConcurrency: 1
maxTrialNumber: 20
trainingService:
  platform: local

tuner:
  className: nas_surrogate.nni.GatedTuner
  codeDirectory: .
  classArgs:
    tuner: TPE
    optimize_mode: maximize
    build_model: trial:build_model
    input_shape: [1, 8, 8]
    constraints:
      - max_params: 20000
      # After `nas-surrogate calibrate --out device.json`:
      # - {max_ms: 0.05, device: device.json}

assessor:
  className: nas_surrogate.nni.SurrogateAssessor
  codeDirectory: .
  classArgs:
    optimize_mode: maximize
    max_steps: 8
    columns: {momentum: 0.9}
