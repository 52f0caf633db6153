# RAD, Figure 4: the two loss weights. The paper's text does not list the values; these lie around its default of 1.
name: rad-paper
dataset: imagenet100
recipe: rad
protocols: {base: 50, steps: 10}
reference: false
keep_checkpoints: last
methods:
  - rad
  - {name: rad, set: {method.alpha: 0.1}}
  - {name: rad, set: {method.alpha: 0.5}}
  - {name: rad, set: {method.alpha: 2}}
  - {name: rad, set: {method.alpha: 10}}
  - {name: rad, set: {method.beta: 0.1}}
  - {name: rad, set: {method.beta: 0.5}}
  - {name: rad, set: {method.beta: 2}}
  - {name: rad, set: {method.beta: 10}}
