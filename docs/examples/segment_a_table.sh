#!/bin/sh
# Segments a mixed table from the shell. It needs the extra `tables`, and writes to the current folder.
set -eu

# Made-up customers of four kinds, with some gaps, and one who was entered twice.
python3 - "${ROWS:-3000}" > customers.csv <<'END'
import random, sys

random.seed(0)
kinds = [(26, 150, "app", "free"), (41, 900, "web", "plus"), (67, 300, "shop", "free"), (45, 4000, "phone", "pro")]
print("customer,age,spend,channel,plan")
for number in range(int(sys.argv[1])):
    age, spend, channel, plan = random.choice(kinds)
    age, spend = round(random.gauss(age, 4)), round(spend * random.lognormvariate(0, 0.5), 2)
    channel, plan = channel if random.random() < 0.85 else random.choice(kinds)[2], plan if number % 20 else ""
    print(f"C{number},{age},{spend},{channel},{plan}")
    if number == 7:
        print(f"C{number}-again,{age},{spend},{channel},{plan}")
END

echo "== What the columns hold"
xpdist describe customers.csv --id customer

# The id is not compared, plans have an order, and spending is skewed, so it is compared by ratios.
kinds="--id customer --ordinal plan=free,plus,pro --log spend"

echo "== How many segments: the highest mean silhouette is best"
for k in ${TRY:-2 3 4 5 6}; do
    xpdist cluster kmedoids customers.csv -k "$k" $kinds --silhouette --with-columns -o "segments-$k.csv"
done

echo "== A profile of four segments"
xpdist describe segments-4.csv --by cluster $kinds --ignore row,centre

# Add --radius 0.001 to find rows that are nearly equal.
echo "== Customers who were entered twice"
xpdist duplicates customers.csv --id customer --with-columns
