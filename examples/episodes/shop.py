"""The tools of the example task. `_state` starts as the example's `state`, and keeps what a call changes."""


def find_order(email, _state):
    if email not in _state["orders"]:
        raise ValueError(f"{email} has no open order")
    return {"order_id": _state["orders"][email]}


def cancel_order(order_id, _state):
    if order_id not in _state["orders"].values():
        raise ValueError(f"there is no order {order_id}")
    if order_id not in _state["cancelled"]:
        _state["cancelled"].append(order_id)
    return {"cancelled": order_id}
