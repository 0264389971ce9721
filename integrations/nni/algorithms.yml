# nnictl algo register --meta algorithms.yml
algorithms:
  - algoType: tuner
    builtinName: SurrogateTuner
    className: nas_surrogate.nni.SurrogateTuner
  - algoType: tuner
    builtinName: Gated
    className: nas_surrogate.nni.GatedTuner
  - algoType: assessor
    builtinName: Surrogate
    className: nas_surrogate.nni.SurrogateAssessor
