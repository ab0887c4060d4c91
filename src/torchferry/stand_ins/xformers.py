"""xformers."""

from torchferry.stand_ins.definition import Package

PACKAGE = Package({}, "Switch the script to its plain PyTorch implementation.", if_installed="keep")
