about: The coding rate's weight (gamma), its eps, and the projections that it is computed on.
variants:
  gamma 1: {loss.gamma: 1, loss.eps: 0.05, loss.rate_on: averaged}
  gamma 0.3: {loss.gamma: 0.3, loss.eps: 0.05, loss.rate_on: averaged}
  gamma 0: {loss.gamma: 0, loss.eps: 0.05, loss.rate_on: averaged}
  gamma 0.3, eps 0.5: {loss.gamma: 0.3, loss.eps: 0.5, loss.rate_on: averaged}
  gamma 0.3, student only: {loss.gamma: 0.3, loss.eps: 0.05, loss.rate_on: student}
