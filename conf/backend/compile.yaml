# torch.compile of the plain formula.
