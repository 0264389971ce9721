searchSpace:
  combination:
    _type: choice
    _value:
      - {width: 11, floor: 0.5, layer: {_name: conv, sizes: [3, 5]}}
      - {width: 90, floor: 0.1, layer: {_name: none}}
      - {width: 12, floor: 0.25, layer: {_name: none}}
      - {width: 13, floor: 9.0, layer: {_name: none}}
      - {width: 14, floor: 0.125, layer: {_name: none}}
      - {width: 15, floor: 7.0, layer: {_name: none}}
      - {width: 16, floor: 6.0, layer: {_name: none}}
      - {width: 17, floor: 6.0, layer: {_name: none}}
trialCommand: python trial.py
trialConcurrency: 2
maxTrialNumber: 4
trainingService:
  platform: local
tuner:
  className: nas_surrogate.nni.GatedTuner
  codeDirectory: .
  classArgs:
    tuner: Batch
    optimize_mode: minimize
    build_model: trial:build_model
    input_shape: [4]
    constraints:
      - {max_params: 3e2}
      - {max_ms: 1000, device: device.json, measure: false, on_unknown: keep}
assessor:
  className: nas_surrogate.nni.SurrogateAssessor
  codeDirectory: .
  classArgs:
    optimize_mode: minimize
    max_steps: 6
    max_reject_rate: 0
