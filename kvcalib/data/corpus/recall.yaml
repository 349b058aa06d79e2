# Model-written material for the text that tests recall. Every person, place and firm is invented.
#
# {name} is one of the words below, {a|b} one of those two, and {#####} so many digits.
# $field is a value that an earlier or the present record holds.

words:
  first: >-
    Alice, Amara, Anton, Bianca, Carlos, Chloe, Daniel, Diana, Elena, Emma, Farid, Felix, Grace, Hana,
    Hugo, Ingrid, Ivan, Jonas, Julia, Karim, Laura, Leo, Marta, Maya, Mei, Nadia, Nora, Omar, Oscar,
    Paula, Priya, Rafael, Rosa, Samuel, Sofia, Tomas, Vera, Victor, Yusuf, Zoe
  last: >-
    Abbott, Alvarez, Baker, Berg, Bishop, Castro, Chen, Costa, Dalton, Duarte, Ellis, Fischer, Foster,
    Grant, Haddad, Hayes, Ito, Jensen, Keller, Khan, Lambert, Larsen, Marsh, Mendez, Moreau, Nakamura,
    Novak, Okafor, Palmer, Patel, Quinn, Reyes, Rossi, Santos, Silva, Turner, Varga, Walsh, Weber, Young
  tree: >-
    Alder, Ash, Aspen, Beech, Birch, Bramble, Cedar, Cherry, Clover, Elm, Fern, Hazel, Heather, Holly,
    Ivy, Juniper, Laurel, Maple, Moss, Oak, Pine, Poplar, Reed, Rowan, Spruce, Thorn, Walnut, Willow
  land: >-
    Bank, Bay, Bridge, Brook, Cross, Farm, Field, Gate, Green, Grove, Harbour, Hill, Lane, Lock, Mill,
    Park, Point, Quay, Ridge, Valley, Wharf, Yard
  city: >-
    Antwerp, Bergen, Bilbao, Bristol, Cork, Denver, Dublin, Geneva, Glasgow, Hamburg, Krakow, Leeds,
    Lisbon, Lyon, Madrid, Milan, Nairobi, Osaka, Oslo, Ottawa, Perth, Porto, Prague, Seattle, Turin
  month: >-
    January, February, March, April, May, June, July, August, September, October, November, December
  weekday: Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday
  few: two, three, four, five, six, seven, eight, nine, ten, twelve, fifteen, twenty
  period: hours, days, working days, weeks, months
  room: >-
    basement, boiler room, canteen, cold store, courtyard, garage, greenhouse, kitchen, laboratory,
    laundry, library, loading bay, lobby, main hall, office, stairwell, store room, workshop
  machine: >-
    air filter, alarm, battery, boiler, compressor, conveyor, crane, fan, freezer, furnace, generator,
    heater, lift, meter, oven, printer, pump, router, scanner, sprinkler, turbine, water tank
  part: >-
    bearing, belt, bracket, cable, cover, fuse, gasket, handle, hinge, hose, motor, panel, seal, sensor,
    spring, switch, thermostat, valve
  fault: >-
    bent, blocked, burnt, corroded, cracked, damp, dirty, jammed, leaking, loose, missing, noisy, worn
  role: >-
    architect, caretaker, cleaner, contractor, driver, duty manager, electrician, engineer, gardener,
    inspector, night porter, nurse, plumber, receptionist, supervisor, surveyor
  goods: >-
    aprons, batteries, blankets, bolts, boots, brushes, buckets, candles, chairs, crates, envelopes,
    gloves, helmets, ladders, lamps, notebooks, pallets, ropes, shelves, tiles, towels, trays
  colour: black, blue, brown, green, grey, orange, purple, red, silver, white, yellow
  weather: flooding, fog, frost, heavy rain, high winds, hot weather, ice, snow, thunderstorms
  paper: >-
    budget, certificate, checklist, drawing, estimate, floor plan, inventory, invoice, logbook, manual,
    receipt, rota, timetable
  service: >-
    archive, billing, booking, calendar, catalog, checkout, export, gateway, import, inventory, ledger,
    login, mailer, metrics, payroll, preview, profile, queue, reports, routing, search, upload
  error: >-
    certificate expired, connection refused, deadlock detected, disk full, host not found,
    invalid token, out of memory, permission denied, quota exceeded, request timed out

# What `--task retrieval` asks for. The first blank is its key.
note: >-
  Delivery note for {tree} House: {first} {last} brings {colour} {goods} from {city} to {land} Road
  under code {######} in {month}, and collects one {fault} {part} on {weekday}.

# A document is a title, some sentences and a table. Each line of its table is a run of such words.
documents:
  - {title: "Delivery rounds from {tree} {land}", cell: "{city}"}
  - {title: "Duty rota for {tree} {land}", cell: "{first}"}
  - {title: "Planting plan for {tree} {land}", cell: "{tree}"}
sentences:
  - "{first} {last} walked round the {room} on {weekday} and found that the {part} of the {machine} was {fault}."
  - "The {machine} in the {room} is checked every {few} {period}, and the result goes into the {paper}."
  - "If the {machine} {stops|overheats|trips|will not start}, tell the {role} before you touch the {part}."
  - "A delivery of {##} {colour} {goods} is due from {city} in {early|late|the middle of} {month}."
  - "During {weather}, the {room} stays {closed|locked|open|heated} and visitors wait in the {room}."
  - "The {role} keeps a copy of the {paper} in the {colour} {folder|cabinet|drawer|box} beside the {machine}."
  - "We {agreed|decided|offered|still hope} to move the {goods} out of the {room} before the end of {month}."
  - "Replacing the {part} would cost about {###} {euros|pounds|dollars} and take {few} {period}."
  - "Nobody has seen the {paper} since {month}, when {first} {last} took it to {city}."
  - "The door to the {room} opens with the code {####}, which the {role} changes every {few} {period}."
  - "{Staff|Residents|Students|Volunteers} have {complained|reported|mentioned} that the {room} is too {cold|dark|warm|crowded|loud} on {weekday} {mornings|afternoons|evenings}."
  - "Last {spring|summer|autumn|winter} the {machine} failed {few} times, mostly after {weather}."
  - "Spare {goods} are kept {above|behind|under|next to} the {machine}, and should be counted each {weekday}."
  - "The {role} from {last} and {last} {thinks|says|doubts|confirmed} that the {fault} {part} can wait until {month}."
  - "Please send the {signed|revised|final|original} {paper} to {first} {last} within {few} {period}."
  - "Work on the {roof|floor|windows|wiring|drains} of the {room} began in {month} and is {nearly finished|behind schedule|on hold|going well}."
  - "New {staff|drivers|tenants|apprentices} spend their first {few} {period} with the {role}, learning to {run|clean|test|reset} the {machine}."
  - "The reading on the {machine} {rose|fell|drifted|jumped} from {###} to {###} overnight, which {surprised|worried|did not trouble} the {role}."
  - "Because the {part} was {fault}, the {machine} was {switched off|sent away|run at half speed|left open} for {few} {period}."
  - "{Parking|Smoking|Eating|Storage} is {allowed|forbidden|discouraged} near the {room}, except on {weekday} or during {weather}."
  - "Our {office|depot|supplier|partner} in {city} has lent us {few} {goods} until the {colour} ones arrive."
  - "Call extension {####} to reach the {role}, or leave a message with {first} in the {room}."
  - "The {old|new|draft|printed} {paper} {shows|lists|mentions|leaves out} a second {machine}, but we could find only its {part}."
  - "It takes {few} people to carry the {machine} from the {room} to the {room}, so book them {early|a day ahead|through the office}."
  - "After some discussion, {first} {last} {accepted|rejected|questioned|postponed} the {role}'s plan to {paint|enlarge|empty|divide} the {room}."
  - "A {colour} light on the {machine} means that its {part} is {fault}, and a {colour} one that all is well."
  - "Spending on {goods} was {##} per cent {higher|lower} than in {month}, {largely|partly|probably} because of {weather}."
  - "The next {visit|audit|drill|meeting} is on the {first|second|third|last} {weekday} of {month}, starting in the {room}."
  - "{Wear|Bring|Ask for|Return} the {colour} {gloves|boots|helmet|jacket|badge} whenever you work {in|near|above} the {room}."
  - "Although the {machine} is {few} years old, the {role} {expects|wants|needs} it to last until the move to {city}."
  - "Photographs of the {fault} {part} are attached to {ticket|order|claim|job} {#####}, together with the {paper}."
  - "{first} {last} is away until {weekday}, so questions about the {paper} should go to the {role}."
  - "The path behind the {room} becomes {slippery|muddy|impassable|dangerous} in {weather}; use the {north|south|east|west} entrance instead."
  - "We tried a {cheaper|larger|lighter|stronger} {part} in the {machine}, and it lasted {only|almost|more than} {few} {period}."
  - "Of the {###} {goods} on the {paper}, {few} were {damaged|wet|the wrong size|never delivered} and went back to {city}."
  - "The {council|landlord|insurer|school} has asked for a new {paper} before the {room} reopens in {month}."
  - "On {weekday} night a {neighbour|guard|visitor|courier} heard the {machine} {rattling|humming|dripping|beeping} and rang {first} {last}."
  - "Before you leave, {lock|sweep|air|check} the {room}, turn the {machine} {off|down|to standby} and hand the keys to the {role}."
  - "There is room for {##} more {goods} in the {room}, provided that the {machine} can still be reached."
  - "The trial in {city} suggests that {cleaning|oiling|tightening|replacing} the {part} every {few} {period} {halves|delays|prevents} most breakdowns."

# Each step makes a thing, which has its own `fields` and those of the earlier thing that it `needs`.
# Records are bare values, each time in another order: every value then has to be looked up, where
# JSON's keys and copied runs would be predicted with ease.
records:
  - makes: customer
    fields: {name: "{first} {last}", street: "{tree} {land}", city: "{city}", state: is on file}
    shows: [name, street, city, state]
  - makes: order
    needs: customer
    fields: {order: "{####}", item: "{colour} {goods}", month: "{month}", seller: "{last}"}
    shows: [name, city, item, month, seller, order, state]
  - makes: shipment
    needs: order
    fields: {day: "{weekday}"}
    shows: [order, name, item, street, month, city, seller, day, state]
  - makes: invoice
    needs: order
    fields: {}
    shows: [order, name, month, seller, item, city, street, state]
  - makes: refund
    needs: order
    fields: {}
    shows: [order, seller, city, name, month, street, item, state]
  - makes: reminder
    needs: order
    fields: {}
    shows: [order, item, name, street, city, month, seller, state]
  - makes: receipt
    needs: order
    fields: {}
    shows: [order, month, item, city, name, seller, street, state]
  - makes: notice
    needs: order
    fields: {}
    shows: [order, name, city, seller, street, item, month, state]

tools:
  - makes: service
    fields:
      service: "{service}-{api|worker|cache|proxy|db|sync}"
      host: "{tree}-{##}"
      regions: "{city} {city} {city} {city} {city} {city}"
      upstream: "{service} {service} {service} {service} {service} {service}"
      owner: "{first} {last}"
    ask: "Where does $service run?"
    tool: find_service
    arguments: [service]
    shows: [host, regions, upstream, owner]
    answer: "$service runs on $host, and $owner looks after it."
  - makes: failure
    needs: service
    fields: {request: "req-{###}", error: "{error}", file: "{service}_{client|handler|store|tasks}.py"}
    ask: "$service is failing. What do its logs say?"
    tool: read_logs
    arguments: [service, regions, upstream]
    shows: [request, error, file]
    answer: "The last error of $service is \"$error\", in $file."
  - makes: ticket
    needs: failure
    fields: {ticket: "OPS-{####}", priority: "{low|normal|high|urgent}"}
    ask: "Open a ticket for request $request."
    tool: open_ticket
    arguments: [request, error, file, owner, regions]
    shows: [ticket, priority]
    answer: "I opened $ticket for $owner."
  - makes: restart
    needs: service
    fields: {status: "{healthy|starting|degraded}"}
    ask: "Restart $service, please."
    tool: restart_service
    arguments: [service, host, upstream, regions]
    shows: [status]
    answer: "$service is $status on $host."
