CARD = "model.json"  # here, so that a bundle can be recognised without importing torch
