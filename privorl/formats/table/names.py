"""What a column's name suggests."""

import re


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


ID = _set("id no nr num number key code uuid guid index idx")
PERSON = _set(
    "person patient subject participant respondent individual employee customer client user member household "
    "student player account hh pat pers subj cust hid hhid pid pidp uid mrn usubjid"
)
EPISODE = _set("episode stay admission hadm icustay encounter session trajectory traj game ep case trace")
# What a recommender or a bandit chooses among.
ITEM = _set("item product article ad arm offer action content movie video song track sku coupon banner")
TIME = _set("time timestamp datetime date day hour minute week month year step timestep t period charttime")
COUNTER = ID | _set("visit occasion round trial wave seq sequence")
CLICK = _set("clicked click converted conversion")
REWARD = CLICK | _set("reward r payoff revenue profit")
TERMINATED = _set("terminated terminal terminals done died dead death churned churn ended")
TRUNCATED = _set("truncated timeout timeouts")
ACTION = _set(
    "action actions choice decision dose dosage treatment trt arm intervention offer therapy drug activity"
)
_PERSONAL = _set("name surname firstname lastname email mail phone mobile address ssn passport iban")
_NOUN = "|".join(sorted(PERSON | EPISODE | ITEM | {"id", "record", "study"}))
_COMPOUND = re.compile(rf"({_NOUN})({'|'.join(sorted(ID))})|(id)({_NOUN})")


def words(name: str) -> list[str]:
    """This parts "patientid" and "idcode", but not "fluid"."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    parts = (match.groups() if (match := _COMPOUND.fullmatch(word)) else [word] for word in found)
    return [part for several in parts for part in several if part]


def nouns(name: str) -> list[str]:
    """Without the words that only say "id", such as "concept:name" in an XES event log."""
    found = [word for word in words(name) if word not in ID | {"concept", "name"}]
    return [word.removesuffix("s") if is_id(name) and word[:-1] in PERSON else word for word in found]


def is_action(name: str) -> bool:
    return bool(ACTION & set(words(name))) or words(name) == ["concept", "name"]


def is_id(name: str) -> bool:
    """Such as "site_id", "idcode" or "nr", but not "occ_code" or "row_no"."""
    found = words(name)
    return found == ["nr"] or bool({"id", "uuid", "guid"} & {*found[:1], *found[-1:]})


def is_item(name: str) -> bool:
    found = nouns(name)
    return bool(ITEM & set(found[-1:])) and (len(found) == 1 or is_id(name))


def is_personal(name: str) -> bool:
    found = set(words(name))
    return bool(found & _PERSONAL) and found <= _PERSONAL | PERSON | ID | _set("first last full e home")
