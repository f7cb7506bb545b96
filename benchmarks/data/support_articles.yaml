# Model-written help articles of businesses that do not exist. Each has questions that it answers,
# and questions on its subject that it does not.
version: 1
articles:
- id: returns
  text: You can return most items within 30 days of delivery. Items must be unworn and have their tags. Start a return under Orders in your account and print the prepaid label. We refund the original payment method once the parcel reaches our warehouse. Earrings and swimwear cannot be returned.
  answered: ["Hi! How do I send a jacket back?", "Can I return a swimsuit? Please explain.", "What condition do returned items need to be in?", "Where does my refund go, and when?"]
  unanswered: ["How many days does a refund take to show on my card?", "How do I exchange a shirt for a larger size?", "What happens if I return a gift that someone else bought?", "Which couriers can I drop the parcel with?"]
- id: shipping
  text: Standard delivery costs $4.95 and takes three to five working days. It is free on orders over $60. Express delivery costs $12 and arrives the next working day if you order before 2 p.m. We email a tracking link when your order leaves the warehouse. We do not deliver to PO boxes.
  answered: ["What are my delivery options?", "Hello, how can I get free shipping?", "I need it by tomorrow. What should I do?", "How do I track my parcel?"]
  unanswered: ["How much is delivery to Canada, and how long does it take?", "What happens if I am not at home for the delivery?", "My parcel is lost. What do I do?", "How do I change my address after ordering?"]
- id: password
  text: To reset your password, choose Forgot password on the sign-in page and enter your email address. We send a link that works for 20 minutes. A new password needs at least 12 characters. After five wrong attempts, your account is locked for one hour. Resetting your password signs you out on all devices.
  answered: ["I forgot my password. What now?", "Why is my account locked?", "What are the rules for a new password?", "Will I stay signed in on my phone after a reset?"]
  unanswered: ["How do I turn on two-factor authentication?", "I no longer have access to my email. How do I get back in?", "How often must I change my password?", "How do I change my username?"]
- id: plans
  text: The Starter plan costs $9 a month and includes three users and 10 GB of storage. The Team plan costs $29 a month, with 20 users and 200 GB. Paying yearly saves 15%. You can upgrade at any time under Billing, and the change applies at once. Every new account starts with a 14-day trial.
  answered: ["What plans do you have?", "We are ten people. Which plan do we need?", "Good morning! How do I upgrade?", "Is there a way to pay less?"]
  unanswered: ["What does the Enterprise plan include?", "What happens to my files if I downgrade?", "Which payment methods do you take?", "What discount do charities get?"]
- id: kettle
  text: Descale the K2 kettle once a month. Fill it halfway with equal parts of water and white vinegar, boil it, and leave it for 30 minutes. Rinse it three times. The mesh filter slides out behind the spout and can be washed by hand. Never put the kettle or its base in water.
  answered: ["How do I descale my kettle?", "How do I clean the filter?", "Can I wash the base in the sink?", "How often should it be descaled, and with what?"]
  unanswered: ["My kettle switches off before it boils. Why?", "How much water does the K2 hold, and how much power does it use?", "What does the blinking red light mean?", "Where do I get a new filter?"]
- id: warranty
  text: Our headphones have a two-year warranty from the date of purchase. It covers faults in materials and workmanship. It does not cover water damage, lost earbuds or worn ear pads. To claim, send your receipt and serial number through the claim form. We repair or replace the product at our choice.
  answered: ["What does the warranty cover?", "How do I make a claim?", "I dropped my headphones in the pool. Am I covered?", "Will I get a new pair or a repair?"]
  unanswered: ["How long does a repair take?", "Where do I find the serial number?", "How can I extend the warranty?", "Who pays for the postage of a repair?"]
- id: baggage
  text: Every fare includes one small bag that fits under the seat. A cabin case of up to 10 kg costs €18 online or €40 at the gate. Checked bags may weigh 23 kg and cost €32 each. Each extra kilogram costs €11. Spare lithium batteries must travel in the cabin.
  answered: ["What luggage can I bring for free?", "My suitcase weighs 25 kg. What will I pay?", "Hey, where should I pack my spare batteries?", "How much is a cabin case?"]
  unanswered: ["What are the size limits for a cabin case?", "How do I bring my bicycle?", "What should I do if my bag does not arrive?", "What liquids can I take on board?"]
- id: hotel
  text: Check-in starts at 3 p.m. and check-out is at 11 a.m. Reception is open all night. Breakfast is served in the Garden Room from 7 to 10 and costs £14. You can leave luggage with us free of charge on the day you arrive or leave. The hotel has no car park.
  answered: ["When can I check in and out?", "Tell me about breakfast.", "We land at 9 a.m. What can we do with our bags?", "I arrive at 2 a.m. Is that a problem?"]
  unanswered: ["What is your policy on dogs?", "How do I get to the hotel from the airport?", "What does a late check-out cost?", "What facilities do the rooms have?"]
- id: card
  text: If your debit card is lost or stolen, freeze it in the app under Cards. A frozen card cannot be used in shops, online or at cash machines, but direct debits continue. You can unfreeze it at any time. A replacement is free and arrives within seven days. Your PIN stays the same.
  answered: ["I lost my card! What should I do?", "What still works while my card is frozen?", "How long until I get a new card, and what does it cost?", "I found my card again. Can I use it?"]
  unanswered: ["Someone spent money with my card. How do I get it back?", "What is my daily withdrawal limit?", "How do I change my PIN?", "What fees apply when I pay abroad?"]
- id: router
  text: A steady green light means that the router is online. An amber light means that it has no internet connection, so check the cable in the WAN port and restart the router. To restore factory settings, hold the Reset button for 15 seconds. The Wi-Fi name and password are printed on the underside.
  answered: ["The light is amber. What do I do?", "How do I do a factory reset?", "Hi there, where is my Wi-Fi password?", "What do the lights mean?"]
  unanswered: ["How do I change the Wi-Fi password?", "How do I update the firmware?", "My Wi-Fi is slow upstairs. How can I fix it?", "How do I set up a guest network?"]
- id: gym
  text: Membership costs $39 a month, with no joining fee. To cancel, give 30 days' notice at the front desk or by email. You can pause your membership for up to three months a year for $5 a month. Members may bring one guest on Sundays. You must be 16 or older to join.
  answered: ["How do I cancel?", "I am going away for two months. What are my options?", "Can I bring a friend?", "What does it cost to join, and who can?"]
  unanswered: ["What are your opening hours?", "Which classes do you offer?", "How do I book a personal trainer?", "What happens if my payment fails?"]
- id: api
  text: Each API key may make 600 requests a minute. Above that, the API answers with status 429 and a Retry-After header. Create or revoke keys under Settings, then Developers. A key is shown only once, when you create it. Send it in the Authorization header as a bearer token.
  answered: ["Why am I getting 429 errors?", "How do I create an API key?", "How do I authenticate my requests?", "I did not save my key. Can I see it again?"]
  unanswered: ["How do I get a higher rate limit?", "How does pagination work?", "Which client libraries do you provide?", "How do I set up webhooks?"]
- id: mealkit
  text: Boxes are delivered on Tuesdays and Fridays between 8 a.m. and 8 p.m. You can skip a week or change your recipes until midnight five days before delivery. Ice packs keep the food cold for 12 hours. Each box has three recipes for two or four people. If an ingredient is missing, report it in the app for a credit.
  answered: ["When do boxes arrive?", "How do I skip a week?", "My box had no onions. What can I do?", "I am at work all day. Will the food be fine?"]
  unanswered: ["How much does a box cost?", "How do you handle nut allergies?", "How do I recycle the ice packs?", "How do I cancel my subscription for good?"]
- id: library
  text: You may borrow up to 12 items at a time. Books are lent for three weeks and DVDs for one. You can renew an item twice online, unless another reader has reserved it. Overdue items cost 20 cents a day, up to $5 an item. The return slot by the main door is always open.
  answered: ["How long can I keep things?", "How do I renew a book?", "What are the fines?", "Hello! Can I return books at night?"]
  unanswered: ["How do I get a library card?", "I lost a book. What will it cost me?", "How do I borrow e-books?", "How do I book a study room?"]
- id: scooter
  text: Unlock a scooter by scanning its QR code in the app. A ride costs $1 to start and 25 cents a minute. Park in a marked bay and take a photo to end the ride. Parking elsewhere brings a $15 fee. Riders must be 18 or older, and passengers are not allowed.
  answered: ["How do I start a ride?", "How do I finish a ride properly?", "What would a ten-minute ride cost?", "Can my child ride with me?"]
  unanswered: ["How fast do the scooters go, and how far?", "What do I do after an accident?", "The battery died during my ride. What now?", "What passes do you have for commuters?"]
- id: energy
  text: Send a meter reading on the first day of each month through your online account. Without one, we estimate your bill from past use. Bills are issued on the 5th and collected by direct debit on the 19th. Smart meters send readings by themselves. If your account is more than £100 in credit, you can ask for a refund.
  answered: ["Why is my bill estimated?", "When do you take my payment?", "I have a smart meter. What do I need to do?", "I am £150 in credit. Can I have it back?"]
  unanswered: ["I am moving house. What should I do?", "How do I read my meter?", "I cannot afford my bill. What help is there?", "How do I get a smart meter installed?"]
- id: pharmacy
  text: Order a repeat prescription in the app at least five days before you run out. Your doctor must approve each order. We text you when it is ready, and keep it for 28 days. Someone else can collect it if they know your address and date of birth. Home delivery is free for people over 70.
  answered: ["How do I order a repeat prescription?", "Can my neighbour collect it for me?", "How will I know that it is ready?", "I am 74. Can you deliver?"]
  unanswered: ["I have run out and it is the weekend. What can I do?", "How much does a prescription cost?", "What should I do with old medicine?", "How do I book a flu jab?"]
- id: tickets
  text: Tickets are sent to your account as QR codes 48 hours before the show. You can transfer a ticket to a friend by entering their email address. Tickets are not refundable unless the event is cancelled. If a show is postponed, your ticket is valid for the new date. Each customer may buy six tickets for an event.
  answered: ["Where are my tickets?", "I can't go any more. What can I do?", "The show was postponed. What happens?", "Thanks for your help! How many tickets can I buy?"]
  unanswered: ["How do I book a wheelchair space?", "What can I bring into the venue?", "What booking fees do you charge?", "How does the presale work?"]
- id: backup
  text: Backups run every night at 2 a.m. and are kept for 35 days. To restore one, open Backups, choose a date and press Restore. A restore creates a new database and never overwrites the current one. You can also take up to five manual snapshots, which are kept until you delete them.
  answered: ["How do I restore yesterday's data?", "How long do you keep backups?", "Will a restore wipe my current database?", "Can I make a backup myself before a migration?"]
  unanswered: ["How are backups encrypted, and where are they stored?", "How long does a restore take?", "How do I download a backup?", "How do I change the time of the backup?"]
- id: pet
  text: The Classic policy pays vet fees of up to £4,000 a year, with an excess of £95 for each condition. Illnesses that began before the policy are not covered. Cover for illness starts 14 days after you join, and cover for accidents starts at once. Send claims within 90 days of treatment, with the vet's invoice.
  answered: ["How much will you pay towards vet bills?", "When does my cover start?", "How do I claim?", "My dog had arthritis before we joined. Is it covered?"]
  unanswered: ["What dental treatment is covered?", "How much is the monthly premium for a cat?", "How quickly are claims paid?", "What cover do I have when travelling abroad?"]
- id: printer
  text: To clear a paper jam, switch the printer off and open the rear door. Pull the sheet out slowly with both hands. The tray holds 150 sheets of A4 paper. If pages show streaks, run Clean Heads from the Maintenance menu. The printer uses type 44 ink cartridges.
  answered: ["Paper is stuck. How do I get it out?", "My pages have stripes on them. Help!", "Which ink do I need?", "How much paper can I load?"]
  unanswered: ["How do I connect the printer to Wi-Fi?", "How do I replace a cartridge?", "How do I print on both sides?", "What does error E07 mean?"]
- id: mobile
  text: Roaming in the EU is included, with a fair-use limit of 12 GB a month. Elsewhere, a Travel Pass costs €6 a day and gives 1 GB of data and 60 minutes of calls. Turn the pass on by texting TRAVEL to 4040. Receiving texts is free everywhere. Ships and aircraft are not covered.
  answered: ["Can I use my phone in Spain?", "I am going to Japan. What do I need?", "Does the pass work on a cruise?", "Evening! Do I pay for incoming texts abroad?"]
  unanswered: ["What happens when I go over the 12 GB?", "How do I get an eSIM?", "How do I keep my number when I switch to you?", "My phone finds no network abroad. What should I try?"]
- id: course
  text: You get a certificate when you finish every lesson and score at least 70% in the final quiz. You may take the quiz three times. Certificates appear under Achievements as PDF files. You keep access to a course for 18 months after buying it. Lessons can be downloaded in the mobile app.
  answered: ["How do I get my certificate?", "I failed the quiz. What now?", "How long do I have to finish?", "Can I study offline?"]
  unanswered: ["How do I correct the name on my certificate?", "What is your refund policy?", "Which universities recognise the certificate?", "How do I contact my instructor?"]
- id: sofa
  text: Sofas are made to order and take six to eight weeks. Our team carries the sofa to any room and takes the packaging away. We call three days ahead to agree on a two-hour slot. For $70 we also remove your old sofa. You can cancel free of charge within seven days of ordering.
  answered: ["How long until my sofa comes?", "What happens on delivery day?", "Can you take my old sofa?", "I ordered yesterday and changed my mind. What can I do?"]
  unanswered: ["What if the sofa does not fit through my door?", "How do I clean the fabric?", "What finance options do you have?", "How do I order fabric samples?"]
