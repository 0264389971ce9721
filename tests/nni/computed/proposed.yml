searchSpace:
  width: {_type: randint, _value: [2, 65]}
  optimizer:
    _type: choice
    _value:
      - {_name: sgd, lr: {_type: loguniform, _value: [0.01, 1]}}
      - {_name: adam, lr: {_type: loguniform, _value: [0.0001, 0.01]}}
trialCommand: python shapes.py
trialConcurrency: 2
maxTrialNumber: 6
trainingService:
  platform: local
tuner:
  className: nas_surrogate.nni.SurrogateTuner
  codeDirectory: .
  classArgs:
    optimize_mode: maximize
    build_model: shapes:build_model
    input_shape: [1, 8, 8]
    constraints:
      - {max_ms: 0.08, device: device.json, measure: false}
    seed: 0
assessor:
  className: nas_surrogate.nni.SurrogateAssessor
  codeDirectory: .
  classArgs:
    optimize_mode: maximize
    max_steps: 6
