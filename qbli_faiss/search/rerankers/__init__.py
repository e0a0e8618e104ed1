"""Stages that revise the verified candidates of one picture."""
