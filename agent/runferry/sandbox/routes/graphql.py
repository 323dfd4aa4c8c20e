"""Check runs and the latest deployments over GraphQL, where each field of a request fails on its own."""

import json
import re
from functools import cache, lru_cache, partial
from importlib.resources import files
from typing import Any

import graphql as gql
from pydantic.alias_generators import to_snake

from runferry.sandbox.http.auth import authorize
from runferry.sandbox.http.routing import API, Body, Call, parse_body
from runferry.sandbox.http.shapes import repo_page
from runferry.sandbox.http.wire import ApiError, HttpResponse, Json, not_found, reply, timestamp
from runferry.sandbox.records import StoredCheck, StoredRepository
from runferry.sandbox.routes import checks

MAX_NODES = 100
ERROR_TYPES = {403: "FORBIDDEN", 404: "NOT_FOUND", 413: "RESOURCE_LIMITS_EXCEEDED"}

_snake = cache(to_snake)


class Query(Body):
    """The body of a GraphQL request."""

    query: str
    variables: dict[str, Any] | None = None
    operationName: str | None = None


@cache
def schema() -> gql.GraphQLSchema:
    return gql.build_schema((files("runferry.sandbox") / "schema.graphql").read_text())


@API.add("POST /graphql")
def graphql(call: Call) -> HttpResponse:
    if call.caller.kind == "anonymous":
        raise ApiError(401, "This endpoint requires you to be authenticated.")
    query = call.body(Query)
    try:
        document = _compile(query.query)
    except gql.GraphQLError as error:
        return reply({"errors": [error.formatted]})
    operation = gql.get_operation_ast(document, query.operationName)
    fields = len(operation.selection_set.selections) if operation else 1
    write = operation is not None and operation.operation is gql.OperationType.MUTATION
    call.limits.spend_points(call.caller, "graphql", write=write, operations=fields)
    result = gql.execute_sync(
        schema(), document, _Root(call), variable_values=query.variables, operation_name=query.operationName
    )
    if write and fields >= call.world.options.mutations_for_502:
        raise ApiError(502, "Something went wrong while executing your query. This may be a timeout.")
    answer: Json = {} if result.data is None else {"data": result.data}
    if result.errors:
        answer["errors"] = [_show_error(error) for error in result.errors]
    return reply(answer)


@lru_cache(maxsize=256)
def _compile(text: str) -> gql.DocumentNode:
    document = gql.parse(text)
    if errors := gql.validate(schema(), document):
        raise errors[0]
    return document


class _Root:
    """Its methods are the fields of Query and Mutation."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._world = call.world
        self._mutations = 0

    def rateLimit(self, _info: object) -> Json:
        quota = self._call.limits.quota(self._call.caller, "graphql")
        return quota.figures() | {"cost": 1, "resetAt": timestamp(quota.reset)}

    def node(self, _info: object, id: str) -> Json | ApiError:
        try:
            if id.startswith("R_"):
                repo = self._repository(id, "metadata", "read")
                return {"__typename": "Repository", "id": id, "deployments": partial(self._deployments, repo)}
            check = self._world.checks_by_id.get(_number("CR", id))
            repo = self._repository(f"R_{check.repository_id if check else 0}", "checks", "read")
            return self._show(checks.find_check(self._world, repo, _number("CR", id)))
        except ApiError as error:
            return error

    def nodes(self, info: object, ids: list[str]) -> list[Json | ApiError]:
        if len(ids) > MAX_NODES:
            raise ApiError(
                422, f"You may not provide more than {MAX_NODES} node ids; you provided {len(ids)}."
            )
        return [self.node(info, node_id) for node_id in ids]

    def createCheckRun(self, _info: object, input: Json) -> Json:
        repo = self._repository(input["repositoryId"], "checks", "write")
        new = parse_body(checks.NewCheck, json.dumps(_as_rest(input)))
        self._pay_for_write("check")
        return {"checkRun": self._show(checks.add_check(self._world, self._call.caller, repo, new))}

    def updateCheckRun(self, _info: object, input: Json) -> Json:
        repo = self._repository(input["repositoryId"], "checks", "write")
        check = checks.find_check(self._world, repo, _number("CR", input["checkRunId"]))
        change = parse_body(checks.CheckChange, json.dumps(_as_rest(input)))
        self._pay_for_write("update")
        checks.change_check(self._world, self._call.caller, check, change)
        return {"checkRun": self._show(check)}

    def _deployments(
        self,
        repo: StoredRepository,
        _info: object,
        environments: list[str] | None = None,
        last: int = 0,
        orderBy: Json | None = None,
    ) -> Json:
        authorize(self._call.caller, repo, "deployments", "read")
        if not 1 <= last <= MAX_NODES:
            raise ApiError(422, f"You must provide a `last` value of 1 to {MAX_NODES}.")
        listed = self._call.listed(repo.deployments.values())
        found = [each for each in listed if environments is None or each.environment in environments]
        if orderBy and orderBy["direction"] == "DESC":
            found.reverse()
        return {
            "nodes": [
                {"databaseId": each.id, "updatedAt": timestamp(each.updated_at)} for each in found[-last:]
            ]
        }

    def _pay_for_write(self, kind: str) -> None:
        self._mutations += 1
        if self._mutations > self._world.options.mutations_carried_out:
            raise ApiError(413, "Resource limits for this query exceeded.")
        try:
            self._call.limits.spend_content(self._call.caller, kind)
        except ApiError:
            raise ApiError(422, "was submitted too quickly") from None

    def _repository(self, node_id: str, scope: str, level: str) -> StoredRepository:
        repo = self._world.repositories.get(_number("R", node_id))
        if repo is None:
            raise not_found()
        authorize(self._call.caller, repo, scope, level)
        return repo

    def _show(self, check: StoredCheck) -> Json:
        node = {"__typename": "CheckRun", "id": f"CR_{check.id}", "databaseId": check.id, "name": check.name}
        url = f"{repo_page(self._world, self._world.repositories[check.repository_id])}/runs/{check.id}"
        return node | {"conclusion": check.conclusion and check.conclusion.upper(), "url": url}


def _number(prefix: str, node_id: str) -> int:
    """The number in a node id of that kind, else 0, which nothing has."""
    found = re.fullmatch(prefix + "_([0-9]{1,18})", node_id)
    return int(found[1]) if found else 0


def _as_rest(value: Any, key: str = "") -> Any:
    """A mutation's input, spelled as the REST API spells it."""
    if isinstance(value, list):
        return [_as_rest(item) for item in value]
    if isinstance(value, dict):
        flat = value | value.get("location", {})
        return {_snake(name): _as_rest(item, name) for name, item in flat.items() if item is not None}
    return value.lower() if key in ("status", "conclusion", "annotationLevel") else value


def _show_error(error: gql.GraphQLError) -> Json:
    cause = error.original_error
    if not isinstance(cause, ApiError):
        return dict(error.formatted)
    message = "Could not resolve to a node with that global id." if cause.status == 404 else cause.message
    return {**error.formatted, "type": ERROR_TYPES.get(cause.status, "UNPROCESSABLE"), "message": message}
