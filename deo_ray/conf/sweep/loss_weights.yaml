about: The optical teacher's class token (a1), late patch tokens (a2) and middle patch tokens (a3).
variants:
  supplement: {loss.a1: 1, loss.a2: 0.5, loss.a3: 0.5}
  none: {loss.a1: 0, loss.a2: 0, loss.a3: 0}
  class token only: {loss.a1: 1, loss.a2: 0, loss.a3: 0}
  patches only: {loss.a1: 0, loss.a2: 0.5, loss.a3: 0.5}
  four times: {loss.a1: 4, loss.a2: 2, loss.a3: 2}
