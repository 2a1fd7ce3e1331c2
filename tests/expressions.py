"""Epilogue expressions for the drawn requests."""

from cutebuild.spec.expression import ACC, Expr

EXPRESSIONS = {"per_token": ACC * Expr("load", name="token_scale", dtype="f32", axes="m")}
