"""Builds small files in the format of AWS's bulk offers."""

import json


def product(usagetype, *rates, region="ap-south-1", **attributes):
    """`rates` are a price, or pairs of an end and a price."""
    place = {"regionCode": region} if region else {}
    tiers = [rate if isinstance(rate, tuple) else ("Inf", rate) for rate in rates]
    return {"usagetype": usagetype, **place, **attributes}, tiers


def instance(name, price, usage="APS3-BoxUsage", **attributes):
    usual = {
        "instanceType": name,
        "vcpu": "4",
        "memory": "16 GiB",
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
    }
    return product(f"{usage}:{name}", price, **usual | attributes)


def offer_file(path, *products):
    def terms(sku, tiers):
        begins = ["0", *(end for end, _ in tiers)]
        dimensions = {
            f"{sku}.{begin}": {"beginRange": begin, "endRange": end, "pricePerUnit": {"USD": price}}
            for begin, (end, price) in reversed(list(zip(begins, tiers, strict=False)))
        }
        return {f"{sku}.TERM": {"priceDimensions": dimensions}}

    skus = {f"SKU{index}": entry for index, entry in enumerate(products)}
    offer = {
        "formatVersion": "v1.0",
        "publicationDate": "2026-11-03T18:21:07Z",
        "products": {sku: {"sku": sku, "attributes": entry[0]} for sku, entry in skus.items()},
        "terms": {
            "OnDemand": {sku: terms(sku, entry[1]) for sku, entry in skus.items()},
            "Reserved": {sku: terms(sku, [("Inf", "0.001")]) for sku in skus},
        },
    }
    path.write_text(json.dumps(offer, indent=2))
    return path
